# Sets `variable` to a folder of headers: the one that the environment or -D names, or else a
# subfolder of a pinned package, fetched once.
function(find_headers variable package sha256 subfolder)
  if(${variable})
    return()
  elseif(DEFINED ENV{${variable}})
    set(${variable} $ENV{${variable}} PARENT_SCOPE)
    return()
  endif()
  set(folder ${AMX_HEADERS_DIR}/${sha256})
  if(NOT EXISTS ${folder}/complete)
    message(STATUS "Fetching ${package}; to build offline, set ${variable}")
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_headers.py
              ${package} ${sha256} ${folder}
      COMMAND_ERROR_IS_FATAL ANY)
    file(TOUCH ${folder}/complete)
  endif()
  set(${variable} ${folder}/${subfolder} PARENT_SCOPE)
endfunction()

set(AMX_HEADERS_DIR ${CMAKE_BINARY_DIR}/headers CACHE PATH "Where fetched headers are kept")
find_headers(ORT_INCLUDE_DIR "onnxruntime-cpp ==1.24.2 hc421db2_0_cpu"
  b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c include/onnxruntime/core/session)
find_headers(HWY_INCLUDE_DIR "libhwy ==1.4.0 h57c4cff_2"
  06ab9eb5db305b29f0f671dced4a43eca4b0c1990351bad963d25341057f74d4 include)
