# Adds the probe for captures and the cuBLASLt and Philox engines to the plugin. They share torch's CUDA libraries,
# which they find by their names.
string(REGEX MATCH "^[0-9]+" torch_cuda_major "${TORCH_CUDA_VERSION}")
if(NOT SHARDWRIGHT_CUDA OR NOT CUDAToolkit_VERSION_MAJOR EQUAL torch_cuda_major)
  message(STATUS "cuBLASLt epilogues are left out, and random tensors will be drawn whole: "
                 "both need a CUDA torch and a toolkit of its major version.")
  return()
endif()
add_library(shardwright_cuda OBJECT ${CMAKE_CURRENT_LIST_DIR}/capture.cpp)
set_target_properties(shardwright_cuda PROPERTIES UNITY_BUILD ON)
target_link_libraries(shardwright_cuda PRIVATE torch::cpu torch::c10_cuda CUDA::cudart)
target_link_libraries(shardwright_plugin PRIVATE shardwright_cuda)

if(TARGET CUDA::cublasLt)
  target_sources(shardwright_cuda PRIVATE ${CMAKE_CURRENT_LIST_DIR}/cublaslt.cpp)
  target_link_libraries(shardwright_cuda PRIVATE CUDA::cublasLt)
else()
  message(STATUS "cuBLASLt epilogues are left out: the CUDA toolkit has no cuBLASLt.")
endif()

# nvcc is called directly: CMake's CUDA language would take longer to set up than the one kernel takes to compile,
# and would be handed the host compiler's flags. Each nvcc rejects host compilers and C libraries that are too new.
set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++17 -O2)
execute_process(COMMAND ${nvcc} -x cu -ptx ${PROJECT_SOURCE_DIR}/ops/random/philox_map.h -o ${CMAKE_CURRENT_BINARY_DIR}/nvcc_probe.ptx
                RESULT_VARIABLE nvcc_status OUTPUT_QUIET ERROR_QUIET)
if(NOT nvcc_status EQUAL 0)
  message(STATUS "Random tensors will be drawn whole: drawing pieces needs a working nvcc.")
  return()
endif()

# One pass of the front end serves all GPUs: machine code for each generation, and PTX for those to come.
set(codes compute_75 sm_75 sm_80 sm_90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND codes sm_100 sm_120)
endif()
list(JOIN codes "," codes)
set(kernel ${CMAKE_CURRENT_LIST_DIR}/philox_kernel)
set(kernel_object ${CMAKE_CURRENT_BINARY_DIR}/philox_kernel.o)
add_custom_command(
  OUTPUT ${kernel_object}
  COMMAND ${nvcc} -arch=compute_75 -code=${codes} -Wno-deprecated-gpu-targets -Xcompiler=-fPIC -I${PROJECT_SOURCE_DIR}
          -c ${kernel}.cu -o ${kernel_object}
  DEPENDS ${kernel}.cu ${kernel}.h ${PROJECT_SOURCE_DIR}/ops/random/philox_map.h
  VERBATIM)
target_sources(shardwright_cuda PRIVATE ${CMAKE_CURRENT_LIST_DIR}/philox_engine.cpp)
target_sources(shardwright_plugin PRIVATE ${kernel_object})
