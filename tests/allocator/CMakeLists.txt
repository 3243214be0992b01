set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
add_compile_options(-O0)  # optimizing these takes longer than it saves
find_package(Threads REQUIRED)

shardwright_gtest(allocator_test SOURCES caching_test.cpp pools_test.cpp random_test.cpp reported_faults_test.cpp
                  LIBRARIES shardwright_allocator_simulation)

# The sanitizer must see the policy too, so this program compiles it again.
get_target_property(policy shardwright_allocator_policy SOURCES)
list(TRANSFORM policy PREPEND ${PROJECT_SOURCE_DIR}/allocator/)
shardwright_gtest(allocator_threads_test SOURCES threads_test.cpp ${policy}
                  ${PROJECT_SOURCE_DIR}/allocator/simulated_device.cpp LIBRARIES Threads::Threads)
include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
check_cxx_source_runs("int main() {}" SHARDWRIGHT_THREAD_SANITIZER)
if(SHARDWRIGHT_THREAD_SANITIZER)
  target_compile_options(allocator_threads_test PRIVATE -fsanitize=thread)
  target_link_options(allocator_threads_test PRIVATE -fsanitize=thread)
else()
  message(WARNING "ThreadSanitizer does not run here, so allocator_threads_test is built without it.")
endif()

# The simulated runtime has the signatures of CUDA 13.
if(NOT TARGET shardwright_allocator OR CUDAToolkit_VERSION VERSION_LESS 13)
  return()
endif()

# Named as the driver is, since PyTorch opens that by name. Its runtime functions come before cudart's.
add_library(simulated_cuda SHARED simulated_cuda/driver.cpp simulated_cuda/machine.cpp simulated_cuda/runtime.cpp)
target_link_libraries(simulated_cuda PRIVATE shardwright_allocator_simulation ${CMAKE_DL_LIBS} PUBLIC CUDA::toolkit)
target_compile_options(simulated_cuda PRIVATE -O1)  # the benchmark times it too
set(folder ${CMAKE_CURRENT_BINARY_DIR}/simulated_cuda)
set_target_properties(simulated_cuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${folder})
file(MAKE_DIRECTORY ${folder})
file(CREATE_LINK libcuda.so.1 ${folder}/libnvidia-ml.so.1 SYMBOLIC)
install(TARGETS simulated_cuda DESTINATION shardwright/simulated_cuda)

shardwright_gtest(
  allocator_binding_test
  SOURCES binding_test.cpp ${PROJECT_SOURCE_DIR}/allocator/cuda/descriptors.cpp
  LIBRARIES simulated_cuda shardwright_allocator shardwright_allocator_simulation torch::c10_cuda CUDA::cudart)
add_test(NAME allocator_binding_test_async COMMAND allocator_binding_test --gtest_brief=1)
set_tests_properties(allocator_binding_test PROPERTIES ENVIRONMENT SHARDWRIGHT_ALLOCATOR=caching)
set_tests_properties(allocator_binding_test_async PROPERTIES ENVIRONMENT SHARDWRIGHT_ALLOCATOR=async,ipc=true TIMEOUT 600)

add_subdirectory(${PROJECT_SOURCE_DIR}/benchmarks/allocator benchmark)
