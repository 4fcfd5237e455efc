# Every rank keeps the whole model. The fastest choice while it fits in half a device.
engine: ddp
precision: bf16  # fp32 master weights, 16-bit compute
