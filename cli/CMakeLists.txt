if(DEFINED SKBUILD_SCRIPTS_DIR)
  set(scripts ${SKBUILD_SCRIPTS_DIR})
else()
  set(scripts bin)
endif()

add_executable(shardwright_command inputs.cpp main.cpp options.cpp plan_commands.cpp python.cpp replay_command.cpp
                                   report.cpp)
target_link_libraries(shardwright_command PRIVATE shardwright_planner shardwright_allocator_simulation)
set_target_properties(shardwright_command PROPERTIES OUTPUT_NAME shardwright INSTALL_RPATH "")
install(TARGETS shardwright_command DESTINATION ${scripts})
