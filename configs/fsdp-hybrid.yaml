# Shards inside groups of ranks and replicates across groups, so that weights are gathered over fast links only.
engine: fsdp
shard_size: 2  # set it to the number of devices in a node
precision: bf16
