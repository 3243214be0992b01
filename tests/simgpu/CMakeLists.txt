# Simulated GPUs for the tests, never installed. docs/internals/simulation.md describes them.
find_path(SHARDWRIGHT_NCCL_INCLUDE nccl.h HINTS ${TORCH_DIR}/../nvidia/nccl/include ${CUDAToolkit_INCLUDE_DIRS})
if(NOT SHARDWRIGHT_CUDA OR NOT CUDAToolkit_VERSION_MAJOR EQUAL 13 OR NOT TORCH_CUDA_VERSION MATCHES "^13\\."
   OR NOT SHARDWRIGHT_NCCL_INCLUDE)
  message(STATUS "The simulated GPUs are left out: they need a torch for CUDA 13, that toolkit's headers, and nccl.h.")
  return()
endif()

find_package(Threads REQUIRED)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# Several products and sums run at the speed of these loops.
add_compile_options(-O1 -ftree-vectorize)

# Named as the driver is, since PyTorch opens that by name.
file(GLOB device_sources CONFIGURE_DEPENDS device/*.cpp)
add_library(simgpu_device SHARED ${device_sources})
set_target_properties(simgpu_device PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
target_include_directories(simgpu_device SYSTEM PRIVATE ${SHARDWRIGHT_NCCL_INCLUDE} PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(simgpu_device PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(simgpu_device PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
file(CREATE_LINK libcuda.so.1 ${CMAKE_CURRENT_BINARY_DIR}/libnvidia-ml.so.1 SYMBOLIC)

import_torch_library(torch::cuda libtorch_cuda.so "torch::cpu;torch::c10_cuda")
add_library(simgpu_operators SHARED operators/route.cpp)
target_compile_definitions(simgpu_operators PRIVATE TORCH_ASSERT_ONLY_METHOD_OPERATORS)
target_link_libraries(simgpu_operators PRIVATE simgpu_device torch::cuda)

add_library(simgpu_run_rank MODULE)
target_link_libraries(simgpu_run_rank PRIVATE run_rank)

add_custom_target(simgpu DEPENDS simgpu_device simgpu_operators simgpu_run_rank)
