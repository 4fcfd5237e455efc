# Deals out whole tensors to ranks: the way to shard GaLore, Muon, Adafactor and 8-bit optimizers.
engine: fairscale
zero_stage: 2  # 1 splits the optimizer state alone
precision: bf16
