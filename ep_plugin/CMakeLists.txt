file(GLOB plugin_sources CONFIGURE_DEPENDS ops/*.cc provider/*.cc)
add_library(onnxruntime_ep_amx SHARED ${plugin_sources})
target_link_libraries(onnxruntime_ep_amx PRIVATE amx_cache amx_kernels)
target_compile_definitions(onnxruntime_ep_amx PRIVATE AMX_VERSION="${SKBUILD_PROJECT_VERSION}")
# Never unloaded: threads keep scratch memory, and sessions keep the operators, past any dlclose.
target_link_options(onnxruntime_ep_amx PRIVATE -Wl,-z,nodelete -Wl,--no-undefined)

find_package(pybind11 CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cc)
pybind11_add_module(_native NO_EXTRAS ${binding_sources})
target_link_libraries(_native PRIVATE amx_kernels)

install(TARGETS onnxruntime_ep_amx _native DESTINATION onnxruntime_ep_amx)
