"""Speed and memory beside hand-written code, accelerate and Lightning Fabric. docs/performance.md has the method."""
