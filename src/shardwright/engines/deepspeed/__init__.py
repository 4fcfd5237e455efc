"""DeepSpeed's ZeRO.

DeepSpeed partitions, gathers and reduces. It is given a stand-in optimizer, and the user's own takes the step on
views of the partitions, one for each parameter. That keeps groups, schedulers and several optimizers working, and a
parameter without a gradient does not decay.
"""
