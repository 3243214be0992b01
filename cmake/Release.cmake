# The quickest clean build of a release. Torch's headers take 20 seconds to parse, and half of that again in each
# file if they are precompiled, so the plugin is two files of about equal cost. -O1 generates code in half the time
# of -O2, which is kept for what runs for every operator, message, allocation or candidate plan.
set(hot "^(plugin/[^/]+|passes/runtime|planner/model_search)/")
set(cold "^planner/model_search/(layered|library|model_plan|planning|stage_tensors|table)\\.")

get_target_property(sources shardwright_plugin SOURCES)
set(objects ${sources})
list(FILTER sources INCLUDE REGEX "\\.cpp$")
list(FILTER objects EXCLUDE REGEX "\\.cpp$")
foreach(source IN LISTS sources)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
  if(path MATCHES ${hot} AND NOT path MATCHES ${cold})
    string(APPEND runtime "#include \"${PROJECT_SOURCE_DIR}/${path}\"\n")
  else()
    string(APPEND rules_and_passes "#include \"${PROJECT_SOURCE_DIR}/${path}\"\n")
  endif()
endforeach()

set(folder ${PROJECT_BINARY_DIR}/plugin/Unity)
file(CONFIGURE OUTPUT ${folder}/runtime.cpp CONTENT "${runtime}")
file(CONFIGURE OUTPUT ${folder}/rules_and_passes.cpp CONTENT "${rules_and_passes}")
set_source_files_properties(${folder}/rules_and_passes.cpp TARGET_DIRECTORY shardwright_plugin PROPERTIES COMPILE_OPTIONS -O1)
# Of the copies of an inline function the linker keeps the first, so the faster file comes first.
set_target_properties(shardwright_plugin PROPERTIES SOURCES "${folder}/runtime.cpp;${folder}/rules_and_passes.cpp;${objects}"
                                                    DISABLE_PRECOMPILE_HEADERS ON)

set_target_properties(shardwright_layout shardwright_planner shardwright_command PROPERTIES UNITY_BUILD ON
                      UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(shardwright_support PRIVATE -O1)
target_compile_options(shardwright_command PRIVATE -O1)
message(STATUS "A first build takes about five minutes of one core. The plugin's two files take over a minute each.")
