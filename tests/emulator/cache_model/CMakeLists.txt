# The back end amx, with every access to memory reported to the model of the caches.
add_library(traced OBJECT ${PROJECT_SOURCE_DIR}/ep_plugin/kernels/amx/backend.cc)
target_link_libraries(traced PRIVATE amx_settings)
target_include_directories(traced BEFORE PRIVATE .)
target_compile_definitions(traced PRIVATE AMX_BACKEND=traced)
target_compile_options(traced PRIVATE $<TARGET_PROPERTY:tiles_avx512,COMPILE_OPTIONS>
  -fsanitize=thread -include ${CMAKE_CURRENT_SOURCE_DIR}/traced.h)

# The model comes first in the link, so that it keeps untraced copies of the inline functions.
add_executable(layer core.cc layer.cc)
target_link_libraries(layer PRIVATE traced kernels amx_settings)
target_link_options(layer PRIVATE LINKER:--wrap=madvise,--wrap=free)
