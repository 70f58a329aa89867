#include <torch/library.h>

void launch_of_load();

TORCH_LIBRARY(an_operator, library) { library.def("launch", launch_of_load); }
