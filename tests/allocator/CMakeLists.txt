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
