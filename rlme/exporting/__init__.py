"""What an export holds beside its weights: its chat template, its stops and its model card; and its upload."""
