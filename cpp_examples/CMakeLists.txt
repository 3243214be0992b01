add_executable(shardwright-run-rank run_rank.cpp)
target_link_libraries(shardwright-run-rank PRIVATE shardwright_plugin)
target_compile_definitions(shardwright-run-rank PRIVATE USE_DISTRIBUTED)
# Nearly all of its compile time goes to PyTorch's headers, and none of its run time to its own code.
target_compile_options(shardwright-run-rank PRIVATE -O0)
install(TARGETS shardwright-run-rank DESTINATION shardwright)
