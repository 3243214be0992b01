# Adds the probe for captures, cuBLASLt and our own kernels to the plugin. They share torch's CUDA libraries,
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

# nvcc is called directly: CMake's CUDA language would take longer to set up than the kernels take to compile,
# and would be handed the host compiler's flags. Each nvcc rejects host compilers and C libraries that are too new.
set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++17 -O2 -I${PROJECT_SOURCE_DIR})
execute_process(COMMAND ${nvcc} -x cu -ptx ${PROJECT_SOURCE_DIR}/ops/random/philox_map.h -o ${CMAKE_CURRENT_BINARY_DIR}/nvcc_probe.ptx
                RESULT_VARIABLE nvcc_status OUTPUT_QUIET ERROR_QUIET)
if(NOT nvcc_status EQUAL 0)
  message(STATUS "Random tensors will be drawn whole, and sliced logits will be slower: both need a working nvcc.")
  return()
endif()

# One pass of the front end serves all GPUs: machine code for each generation, and PTX for those to come.
set(codes compute_75 sm_75 sm_80 sm_90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND codes sm_100 sm_120)
endif()
list(JOIN codes "," codes)
foreach(name philox_kernel logit_kernels)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${nvcc} -arch=compute_75 -code=${codes} -Wno-deprecated-gpu-targets -Xcompiler=-fPIC
            -MD -MF ${object}.d -c ${CMAKE_CURRENT_LIST_DIR}/${name}.cu -o ${object}
    DEPENDS ${CMAKE_CURRENT_LIST_DIR}/${name}.cu
    DEPFILE ${object}.d
    VERBATIM)
  target_sources(shardwright_plugin PRIVATE ${object})
endforeach()
target_sources(shardwright_cuda PRIVATE ${CMAKE_CURRENT_LIST_DIR}/kernel_engines.cpp)
