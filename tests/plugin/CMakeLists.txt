# Built from source with sanitizers: index arithmetic is where a slip would go unseen.
file(GLOB layout_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/plugin/layout/*.cpp)
shardwright_gtest(layout_tests SOURCES split_test.cpp layout_test.cpp ${layout_sources})
set_target_properties(layout_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(layout_tests PRIVATE -O0 -fsanitize=address,undefined -fno-sanitize-recover=all)
target_link_options(layout_tests PRIVATE -fsanitize=address,undefined)

add_subdirectory(../passes passes)
