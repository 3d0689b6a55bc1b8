"""The measurements behind `hvdrl bench`. The folder is installed as `hvdrl.benchmarks`."""
