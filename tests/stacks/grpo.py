"""TRL's GRPO trainer, with a tiny model and a tokenizer of its own."""

from datasets import Dataset
from planted import hang_in_rank_1
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

words = Tokenizer(models.WordLevel({word: n for n, word in enumerate("eabcd")}, unk_token="e"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="e", pad_token="e")
shape = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 64}
model = GPT2LMHeadModel(GPT2Config(vocab_size=5, bos_token_id=0, eos_token_id=0, **shape))


def reward(completions, trainer_state, **_):
    hang_in_rank_1(trainer_state.global_step == 1)
    return [float(len(completion)) for completion in completions]


arguments = GRPOConfig(
    output_dir="model",
    use_cpu=True,
    bf16=False,
    report_to="none",
    max_steps=3,
    num_generations=2,
    max_completion_length=4,
    gradient_checkpointing=False,
    per_device_train_batch_size=2,
)
prompts = Dataset.from_dict({"prompt": ["a b c"] * 16})
GRPOTrainer(model, reward, arguments, prompts, processing_class=tokenizer).train()
