cmake_minimum_required(VERSION 3.24)
project(onnxruntime_ep_amx LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
include(cmake/headers.cmake)

add_library(amx_settings INTERFACE)
target_include_directories(amx_settings INTERFACE ep_plugin)
target_include_directories(amx_settings SYSTEM INTERFACE ${HWY_INCLUDE_DIR} ${ORT_INCLUDE_DIR})
# Without the first, Highway would fall back to SSSE3 for want of instructions that we never use.
target_compile_definitions(amx_settings INTERFACE
  HWY_DISABLE_PCLMUL_AES HWY_COMPILE_ONLY_STATIC HWY_HEADER_ONLY ORT_API_MANUAL_INIT)
# A multiply and an add that the compiler fused in one place and not in another would make a row's
# bits depend on where in the batch it is.
target_compile_options(amx_settings INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra)

add_subdirectory(ep_plugin/kernels)
add_subdirectory(ep_plugin/cache)

if(SKBUILD)
  add_subdirectory(ep_plugin)
  include(cmake/notices.cmake)
endif()

option(AMX_KERNEL_CHECK "Build the stand-alone check of the kernels" OFF)
if(AMX_KERNEL_CHECK)
  add_subdirectory(tests/native)
endif()

option(AMX_CACHE_MODEL "Build the program that counts a layer's cache traffic on AMX" OFF)
if(AMX_CACHE_MODEL)
  add_subdirectory(tests/emulator/cache_model)
endif()
