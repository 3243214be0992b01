find_package(nlohmann_json 3.9 QUIET)
if(NOT nlohmann_json_FOUND)
  message(WARNING "nlohmann/json was not found, so the planner and its commands are left out. "
                  "Install nlohmann-json3-dev to get them.")
  return()
endif()

# The planner needs no torch, so that the command starts at once and runs anywhere.
add_library(
  shardwright_planner STATIC
  accurate/accurate_model.cpp
  accurate/estimate.cpp
  accurate/frame_search.cpp
  accurate/layer_cost.cpp
  accurate/pipeline_cost.cpp
  accurate/run.cpp
  accurate/space.cpp
  galvatron/convert.cpp
  galvatron/formulas.cpp
  galvatron/galvatron_model.cpp
  galvatron/pipeline.cpp
  galvatron/problem.cpp
  hardware/hardware.cpp
  hardware/hardware_file.cpp
  hardware/hardware_fit.cpp
  hardware/presets.cpp
  model/model_file.cpp
  model/transformer.cpp
  model/transformer_config.cpp
  plan.cpp
  plan_file.cpp
  search/division.cpp
  search/search.cpp
  search/stage.cpp
  support/files.cpp
  support/fit.cpp
  support/json.cpp
  support/text.cpp)
target_link_libraries(shardwright_planner PRIVATE nlohmann_json::nlohmann_json)

# sw.plan reads the rule table, so it is part of the plugin's library.
if(TARGET shardwright_plugin)
  file(GLOB automatic_sources CONFIGURE_DEPENDS automatic/*.cpp)
  target_sources(shardwright_plugin PRIVATE ${automatic_sources})
  target_link_libraries(shardwright_plugin PRIVATE shardwright_planner)
endif()
