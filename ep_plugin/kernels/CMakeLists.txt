add_library(kernels STATIC
  activation_tables.cc blocking.cc chunks.cc cpu.cc crew.cc gate.cc int4_rounding.cc isa.cc
  key_path.cc pack_weights.cc packed_weights.cc scratch.cc token_groups.cc tuning_file.cc
  unpack_row.cc)
target_link_libraries(kernels PRIVATE amx_settings)

set(AMX_LEAVE_OUT "" CACHE STRING "Back ends that are not to be built, for a quicker check")

# One source, compiled with one instruction set's flags into a namespace of its own.
#
# The object also has its copies of inline functions from outside that namespace, such as std::min.
# The linker would keep one copy of each for all callers, and so could run AVX-512 on any CPU. So the
# object is sealed: its copies become private, and the only symbol that it offers is backend().
function(add_backend name source)
  if(name IN_LIST AMX_LEAVE_OUT)
    return()
  endif()
  add_library(${name} OBJECT ${source})
  target_link_libraries(${name} PRIVATE amx_settings)
  target_compile_definitions(${name} PRIVATE AMX_BACKEND=${name})
  # objcopy can seal neither code that is made at link time nor GCC's "unique" symbols.
  target_compile_options(${name} PRIVATE ${ARGN} -fno-lto $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
  set(sealed ${CMAKE_CURRENT_BINARY_DIR}/${name}.sealed.o)
  add_custom_command(OUTPUT ${sealed} DEPENDS ${name} $<TARGET_OBJECTS:${name}> VERBATIM
    COMMAND ${CMAKE_OBJCOPY} --remove-section=.group
            --wildcard --keep-global-symbol=_ZN3amx*7backendEv $<TARGET_OBJECTS:${name}> ${sealed})
  target_sources(backends PRIVATE ${sealed})
endfunction()

add_library(backends STATIC)
set_target_properties(backends PROPERTIES LINKER_LANGUAGE CXX)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mbmi -mbmi2 -mf16c -mtune=haswell)
  set(avx512bw_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512cd
    -mtune=skylake-avx512)
  set(avx512_flags ${avx512bw_flags} -mavx512vnni -mtune=icelake-server)
  add_backend(tiles_avx512 amx/backend.cc ${avx512_flags} -mprfchw)
  add_backend(tiles_avx2 amx/backend.cc ${avx2_flags})
  add_backend(avx512 avx512/backend.cc ${avx512_flags})
  add_backend(avx512bw avx2/backend.cc ${avx512bw_flags})
  add_backend(avxvnni avxvnni/backend.cc ${avx2_flags} -mavxvnni)
  add_backend(avx2 avx2/backend.cc ${avx2_flags})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  # GCC's first scheduling pass gathers a kernel's loads ahead of its multiplies, and then spills.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_backend(neonbf16 neon/backend.cc -march=armv8.2-a+bf16+i8mm)
  add_backend(neondot neon/backend.cc -march=armv8.2-a+dotprod)
endif()
add_backend(portable portable/backend.cc)

# Whole archives, since nothing else would replace isa.cc's weak stand-ins.
add_library(amx_kernels INTERFACE)
target_link_libraries(amx_kernels INTERFACE "$<LINK_LIBRARY:WHOLE_ARCHIVE,kernels,backends>" amx_settings)
