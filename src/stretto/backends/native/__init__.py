"""The default back end: passes are traced into programs that C++ kernels run."""
