"""From Okabe and Ito's palette for colour-blind readers. Only a culprit is ever vermilion."""

CULPRIT, WAITED, UNFINISHED, DIFFERENT = "#D55E00", "#56B4E9", "#0072B2", "#F0E442"
WORKING, INK, FAINT = "#E4E4E4", "#1A1A1A", "#6B6B6B"
