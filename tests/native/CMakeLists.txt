# These are built only when they are asked for by name.
add_library(checks OBJECT EXCLUDE_FROM_ALL kernel_check.cc)
target_link_libraries(checks PRIVATE amx_settings)
add_executable(kernel_check EXCLUDE_FROM_ALL)
target_link_libraries(kernel_check PRIVATE checks amx_cache amx_kernels)

# The same program with AVX2 where the portable code belongs, to show that an old CPU refuses it.
add_executable(planted_leak EXCLUDE_FROM_ALL)
target_link_libraries(planted_leak PRIVATE checks amx_cache amx_kernels)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_link_options(planted_leak PRIVATE
    LINKER:--defsym=_ZN3amx8portable7backendEv=_ZN3amx4avx27backendEv)

  # Linked in and not preloaded, so that a sanitizer sees what the tile instructions touch.
  add_library(emulator OBJECT EXCLUDE_FROM_ALL ../emulator/emulator.cc)
  target_compile_options(emulator PRIVATE -O3 -Wall -Wextra)
  target_link_libraries(kernel_check PRIVATE emulator)
endif()
