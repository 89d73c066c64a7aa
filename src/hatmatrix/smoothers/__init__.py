"""Linear smoothers: each predicts by a weighted sum of the observed responses."""
