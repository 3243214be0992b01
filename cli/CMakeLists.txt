if(DEFINED SKBUILD_SCRIPTS_DIR)
  set(scripts ${SKBUILD_SCRIPTS_DIR})
else()
  set(scripts bin)
endif()

add_executable(shardwright_command inputs.cpp main.cpp options.cpp plan_commands.cpp python.cpp replay_command.cpp
                                   report.cpp)
target_link_libraries(shardwright_command PRIVATE shardwright_planner shardwright_allocator_simulation)
# It only parses and prints, so it is compiled the quickest way.
target_compile_options(shardwright_command PRIVATE -O0)
set_target_properties(shardwright_command PROPERTIES OUTPUT_NAME shardwright INSTALL_RPATH "" UNITY_BUILD ON
                                                     UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS shardwright_command DESTINATION ${scripts})
