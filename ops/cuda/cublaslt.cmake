# Adds the cuBLASLt engine and the probe for captures to the plugin. They share torch's CUDA libraries, which they
# find by their names.
string(REGEX MATCH "^[0-9]+" torch_cuda_major "${TORCH_CUDA_VERSION}")
if(SHARDWRIGHT_CUDA AND TARGET CUDA::cublasLt AND CUDAToolkit_VERSION_MAJOR EQUAL torch_cuda_major)
  add_library(shardwright_cublaslt OBJECT ${CMAKE_CURRENT_LIST_DIR}/cublaslt.cpp ${CMAKE_CURRENT_LIST_DIR}/capture.cpp)
  target_link_libraries(shardwright_cublaslt PRIVATE torch::cpu torch::c10_cuda CUDA::cublasLt CUDA::cudart)
  target_link_libraries(shardwright_plugin PRIVATE shardwright_cublaslt)
else()
  message(STATUS "cuBLASLt epilogues are left out: they need a CUDA torch and a toolkit of its major version.")
endif()
