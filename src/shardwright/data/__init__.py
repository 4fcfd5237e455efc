"""Prepared loaders.

| module | job |
|---|---|
| `loader` | the class that the script gets, and how `prepare` makes it |
| `iterator` | its iterator, and loaders that are read side by side |
| `state` | its random streams, its batches on the device and its `state_dict` |
| `epochs`, `iteration`, `loops` | which iterations are epochs, and where a checkpoint resumes |
| `sources`, `sharder`, `hf_streams`, `randomness` | one epoch's batches for this rank |
| `meshes` | which ranks share a batch after a call of `prepare` |
| `padding` | the rows that `gather(loader=)` leaves out |
"""

from shardwright.data.loader import PreparedLoader, loader_facts, prepare_loader, tie_loaders
from shardwright.data.meshes import mesh_for_data

__all__ = ["PreparedLoader", "loader_facts", "mesh_for_data", "prepare_loader", "tie_loaders"]
