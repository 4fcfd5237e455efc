#!/bin/sh
# One rank for each visible GPU, or NPROC ranks.
#
#   CUDA_VISIBLE_DEVICES=0,1 launch/one-node.sh --config configs/fsdp.yaml train.py --lr 1e-5
set -eu

exec shardwright launch ${NPROC:+--nproc "$NPROC"} "$@"
