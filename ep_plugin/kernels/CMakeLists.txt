add_library(kernels STATIC
  blocking.cc cpu.cc isa.cc pack_weights.cc packed_weights.cc scratch.cc token_plan.cc
  tuning_file.cc)
target_link_libraries(kernels PRIVATE amx_settings)

# One source, compiled with one instruction set's flags into a namespace of its own.
function(add_backend name source)
  add_library(${name} OBJECT ${source})
  target_link_libraries(${name} PRIVATE amx_settings)
  target_compile_definitions(${name} PRIVATE AMX_BACKEND=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  set_property(GLOBAL APPEND PROPERTY AMX_BACKEND_OBJECTS $<TARGET_OBJECTS:${name}>)
endfunction()

# Weakest first: of the copies of a standard inline function, the linker keeps the first it meets.
add_backend(portable portable/backend.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mbmi -mbmi2 -mf16c -mtune=haswell)
  set(avx512bw_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512cd
    -mtune=skylake-avx512)
  set(avx512_flags ${avx512bw_flags} -mavx512vnni -mtune=icelake-server)
  add_backend(avx2 avx2/backend.cc ${avx2_flags})
  add_backend(tiles_avx2 amx/backend.cc ${avx2_flags})
  add_backend(avx512bw avx2/backend.cc ${avx512bw_flags})
  add_backend(avx512 avx512/backend.cc ${avx512_flags})
  add_backend(tiles_avx512 amx/backend.cc ${avx512_flags})
endif()

get_property(backend_objects GLOBAL PROPERTY AMX_BACKEND_OBJECTS)
add_library(backends STATIC ${backend_objects})
set_target_properties(backends PROPERTIES LINKER_LANGUAGE CXX)
# Whole archives, so that the order above is the order of the link.
add_library(amx_kernels INTERFACE)
target_link_libraries(amx_kernels INTERFACE "$<LINK_LIBRARY:WHOLE_ARCHIVE,kernels,backends>" amx_settings)
