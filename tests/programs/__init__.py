"""Random training programs, each of which must end as in plain PyTorch or be refused where a habit allows it."""
