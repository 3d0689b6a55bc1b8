"""Everything that passes between ranks. No other package imports Horovod or mpi4py."""
