// The operators' schemas and limits, for the graph passes.
#pragma once

#include <pybind11/pybind11.h>

namespace amx {

void bind_schemas(pybind11::module_& module);

}  // namespace amx
