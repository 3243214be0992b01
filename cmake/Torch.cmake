# Imported targets for the torch that Python has installed. find_package(Torch) is avoided: with a CUDA
# torch it demands a toolkit, which the core does not need.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

execute_process(
  COMMAND ${Python_EXECUTABLE} -W ignore -c
          "import sys, torch; print(torch.__path__[0], torch.__version__, torch.version.cuda or 'none', int(torch.compiled_with_cxx11_abi()), *filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install torch first, then build with "
                      "`pip install --no-build-isolation .`, or run `make build`.")
endif()
list(GET torch_facts 0 TORCH_DIR)
list(GET torch_facts 1 TORCH_FULL_VERSION)
list(GET torch_facts 2 TORCH_CUDA_VERSION)
list(GET torch_facts 3 TORCH_CXX11_ABI)
list(SUBLIST torch_facts 4 -1 PYTHON_MODULE_PATH)
string(REGEX MATCH "^[0-9]+\\.[0-9]+\\.[0-9]+" TORCH_VERSION ${TORCH_FULL_VERSION})
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "shardwright needs torch 2.11 or newer, but found ${TORCH_FULL_VERSION}.")
endif()

# Python compares this record with the running torch before it opens a library.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/built_with.json CONTENT
     "{\"torch\": \"${TORCH_FULL_VERSION}\", \"cuda\": \"${TORCH_CUDA_VERSION}\", \"cxx11_abi\": ${TORCH_CXX11_ABI}}\n")
install(FILES ${PROJECT_BINARY_DIR}/built_with.json DESTINATION shardwright)

# The headers lie beside the libraries, which conda keeps outside the package and only links to.
file(REAL_PATH ${TORCH_DIR}/lib/libc10.so torch_library)
cmake_path(SET TORCH_INCLUDE NORMALIZE ${torch_library}/../../include)
file(REAL_PATH ${TORCH_DIR} torch_package)
cmake_path(GET torch_library PARENT_PATH torch_libraries)
cmake_path(RELATIVE_PATH torch_libraries BASE_DIRECTORY ${torch_package})
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/${torch_libraries};$ORIGIN/../torch/lib")
list(REMOVE_DUPLICATES CMAKE_INSTALL_RPATH)

add_library(torch::headers INTERFACE IMPORTED)
# What torch's own libraries need is for the loader to find.
target_link_options(torch::headers INTERFACE LINKER:--allow-shlib-undefined)
target_include_directories(torch::headers INTERFACE ${TORCH_INCLUDE} ${TORCH_INCLUDE}/torch/csrc/api/include)
target_compile_definitions(torch::headers INTERFACE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})

function(import_torch_library target file needs)
  add_library(${target} SHARED IMPORTED)
  set_target_properties(${target} PROPERTIES IMPORTED_LOCATION ${TORCH_DIR}/lib/${file})
  target_link_libraries(${target} INTERFACE ${needs})
endfunction()
import_torch_library(torch::c10 libc10.so torch::headers)
import_torch_library(torch::cpu libtorch_cpu.so torch::c10)

set(SHARDWRIGHT_CUDA OFF)
if(EXISTS ${TORCH_DIR}/lib/libc10_cuda.so)
  import_torch_library(torch::c10_cuda libc10_cuda.so torch::c10)
  find_package(CUDAToolkit QUIET)
  set(SHARDWRIGHT_CUDA ${CUDAToolkit_FOUND})
endif()
message(STATUS "torch ${TORCH_FULL_VERSION}; parts that need a CUDA toolkit: ${SHARDWRIGHT_CUDA}")
