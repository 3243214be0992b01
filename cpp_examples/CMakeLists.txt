# The tests also load it as a library, into a process that has simulated GPUs.
add_library(run_rank OBJECT run_rank.cpp)
add_executable(shardwright-run-rank)
target_link_libraries(shardwright-run-rank PRIVATE run_rank)
target_link_libraries(run_rank PUBLIC shardwright_plugin)
target_compile_definitions(run_rank PRIVATE USE_DISTRIBUTED)
# Nearly all of its compile time goes to PyTorch's headers, and none of its run time to its own code.
target_compile_options(run_rank PRIVATE -O0)

list(TRANSFORM PYTHON_MODULE_PATH APPEND /nvidia/nccl OUTPUT_VARIABLE nccl_wheels)
find_path(NCCL_INCLUDE nccl.h HINTS ${nccl_wheels} PATH_SUFFIXES include)
find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${nccl_wheels} PATH_SUFFIXES lib)
if(SHARDWRIGHT_CUDA AND NCCL_INCLUDE AND NCCL_LIBRARY)
  target_compile_definitions(run_rank PRIVATE WITH_NCCL)
  target_include_directories(run_rank SYSTEM PRIVATE ${NCCL_INCLUDE} ${CUDAToolkit_INCLUDE_DIRS})
  # Nothing calls torch's CUDA library by name, but it has the kernels.
  import_torch_library(torch::cuda libtorch_cuda.so torch::c10_cuda)
  target_link_options(shardwright-run-rank PRIVATE LINKER:--no-as-needed)
  target_link_libraries(run_rank PUBLIC torch::cuda ${NCCL_LIBRARY})
  set_property(TARGET shardwright-run-rank APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../nvidia/nccl/lib")
else()
  message(STATUS "shardwright-run-rank will run on CPUs only: GPUs need a CUDA torch, a toolkit and nccl.h.")
endif()
install(TARGETS shardwright-run-rank DESTINATION shardwright)
