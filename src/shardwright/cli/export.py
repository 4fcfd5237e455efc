"""`shardwright export`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its newest")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--dtype", help="bf16, fp16 or fp32 (default: as stored)")
    parser.add_argument("--model", type=int, default=0, help="which of several saved models, from 0")
    parser.add_argument("--ema", action="store_true", help="write the saved average in place of the weights")
    parser.add_argument(
        "--original-keys", action="store_true", help="write the keys that save_pretrained would; needs transformers"
    )


def run(chosen: argparse.Namespace) -> int:
    from shardwright.checkpoint.export import export_checkpoint

    used = export_checkpoint(
        chosen.checkpoint, chosen.out, chosen.dtype, chosen.model, chosen.ema, chosen.original_keys
    )
    print(f"exported {used} to {chosen.out}")
    return 0
