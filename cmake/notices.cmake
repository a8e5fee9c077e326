# Puts the licences of the headers that are compiled in into the wheel, each from its own package.
function(install_notice name variable found)
  if(DEFINED ENV{${variable}})
    set(found $ENV{${variable}})
  endif()
  if(EXISTS "${found}")
    install(FILES ${found} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${name})
  elseif(DEFINED ENV{AMX_REQUIRE_NOTICES})
    message(FATAL_ERROR "A wheel to ship needs the licence of ${name}: set ${variable} to its file")
  endif()
endfunction()

# The first two are where a conda-forge package keeps its licence.
cmake_path(SET ort_licence NORMALIZE ${ORT_INCLUDE_DIR}/../../../../info/licenses/LICENSE)
cmake_path(SET hwy_licence NORMALIZE ${HWY_INCLUDE_DIR}/../info/licenses/LICENSE)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import files
print(next(file.locate() for file in files('pybind11') if file.name == 'LICENSE'), end='')"
  OUTPUT_VARIABLE pybind11_licence ERROR_QUIET)

install_notice(onnxruntime ORT_LICENSE_FILE "${ort_licence}")
install_notice(highway HWY_LICENSE_FILE "${hwy_licence}")
install_notice(pybind11 PYBIND11_LICENSE_FILE "${pybind11_licence}")
