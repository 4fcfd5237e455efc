"""DeepSpeed's ZeRO. The private names of DeepSpeed that we use are in this package.

DeepSpeed partitions, gathers and reduces. It is given a stand-in optimizer, and the user's own takes the
step on per-weight views of the partitions. That keeps groups, schedulers and several optimizers working,
and a weight without a gradient does not decay.
"""
