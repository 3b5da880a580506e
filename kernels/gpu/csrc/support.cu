// The kernels that run around the products. Which of them do depends on the token count, so they
// share a module: a new count must compile nothing.
#include "permute.cuh"
#if PACK == 8
#include "gate.cuh"
#include "merge.cuh"
#include "prepare.cuh"
#endif
