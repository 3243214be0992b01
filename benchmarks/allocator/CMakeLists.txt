add_executable(allocator_benchmark EXCLUDE_FROM_ALL play.cpp)
target_compile_options(allocator_benchmark PRIVATE -O2)
set_target_properties(allocator_benchmark PROPERTIES UNITY_BUILD OFF RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(allocator_benchmark PRIVATE simulated_cuda shardwright_allocator shardwright_allocator_simulation
                                                  torch::c10_cuda CUDA::cudart)
