kvrelay_test(grammar DEPS kvrelay_grammar)

# For test_schemas.py.
add_executable(grammar_walk walk_main.cc)
target_link_libraries(grammar_walk PRIVATE kvrelay_grammar)
target_compile_options(grammar_walk PRIVATE -O0)
set_target_properties(grammar_walk PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
