find_package(Threads REQUIRED)

shardwright_sanitized(sanitized_policy LIKE shardwright_allocator_policy LIBRARIES sanitized_support)
shardwright_sanitized(sanitized_simulation LIKE shardwright_allocator_simulation LIBRARIES sanitized_policy)
shardwright_gtest(
  allocator_test
  SOURCES caching_test.cpp pools_test.cpp random_test.cpp reported_faults_test.cpp threads_test.cpp
  LIBRARIES sanitized_simulation Threads::Threads)

# ThreadSanitizer cannot share a program with AddressSanitizer, so this one compiles the policy once more.
include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
check_cxx_source_runs("int main() {}" SHARDWRIGHT_THREAD_SANITIZER)
if(SHARDWRIGHT_THREAD_SANITIZER)
  shardwright_sources_of(shardwright_allocator_policy policy)
  shardwright_gtest(
    allocator_threads_test
    SOURCES threads_test.cpp ${policy} ${PROJECT_SOURCE_DIR}/allocator/simulated_device.cpp
    LIBRARIES shardwright_support Threads::Threads
    SANITIZERS thread)
else()
  message(WARNING "ThreadSanitizer does not run here, so allocator_threads_test is left out.")
endif()

# The replay's device behind CUDA 13's signatures, for C++ programs that inject failures or count driver calls.
if(NOT TARGET shardwright_allocator OR CUDAToolkit_VERSION VERSION_LESS 13)
  return()
endif()

# Named as the driver is, since PyTorch opens that by name. Its runtime functions come before cudart's.
add_library(simulated_cuda SHARED simulated_cuda/driver.cpp simulated_cuda/machine.cpp simulated_cuda/runtime.cpp)
target_link_libraries(simulated_cuda PRIVATE shardwright_allocator_simulation ${CMAKE_DL_LIBS} PUBLIC CUDA::toolkit)
target_compile_options(simulated_cuda PRIVATE -O1)  # the benchmark times it too
set(folder ${CMAKE_CURRENT_BINARY_DIR}/simulated_cuda)
set_target_properties(simulated_cuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${folder}
                                                UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
file(MAKE_DIRECTORY ${folder})
file(CREATE_LINK libcuda.so.1 ${folder}/libnvidia-ml.so.1 SYMBOLIC)

shardwright_sanitized(sanitized_allocator LIKE shardwright_allocator
                      LIBRARIES sanitized_policy torch::c10_cuda CUDA::cudart Threads::Threads)
shardwright_gtest(allocator_binding_test SOURCES binding_test.cpp
                  LIBRARIES simulated_cuda sanitized_allocator sanitized_simulation)
add_test(NAME allocator_binding_test_async COMMAND allocator_binding_test --gtest_brief=1)
set_tests_properties(allocator_binding_test PROPERTIES ENVIRONMENT SHARDWRIGHT_ALLOCATOR=caching)
set_tests_properties(allocator_binding_test_async PROPERTIES ENVIRONMENT SHARDWRIGHT_ALLOCATOR=async,ipc=true TIMEOUT 600)

add_subdirectory(${PROJECT_SOURCE_DIR}/benchmarks/allocator benchmark)
