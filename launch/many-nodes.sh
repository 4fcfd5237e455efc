#!/bin/sh
# Run it on every node, with that node's NODE_RANK. HEAD is the host name of node 0.
#
#   NNODES=2 NODE_RANK=0 HEAD=node0 launch/many-nodes.sh --config configs/fsdp.yaml train.py
set -eu

exec shardwright launch \
    --nnodes "${NNODES:?the number of nodes}" \
    --node-rank "${NODE_RANK:?the number of this node, from 0}" \
    --rdzv-endpoint "${HEAD:?the host name of node 0}:${PORT:-29500}" \
    ${NPROC:+--nproc "$NPROC"} "$@"
