add_executable(kernel_check kernel_check.cc)
target_link_libraries(kernel_check PRIVATE amx_kernels)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Linked in and not preloaded, so that a sanitizer sees what the tile instructions touch.
  add_library(emulator OBJECT ../emulator/emulator.cc)
  target_compile_options(emulator PRIVATE -O3 -Wall -Wextra)
  target_link_libraries(kernel_check PRIVATE emulator)
endif()
