# Writes a changed copy of xgrammar's fsm.cc to the build folder, as shared_fsm.cc.
#
# All the rules of a grammar share one automaton, but xgrammar serialises it once for each rule.
# That is quadratic: 300 properties make 60 MB. In the copy, a rule leaves the automaton out, and
# takes the one that was read last, which is its grammar's.

file(READ ${root}/cpp/fsm.cc fsm)

function(xgrammar_replace old new)
  string(FIND "${fsm}" "${old}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "${root} is not xgrammar ${version}: cpp/fsm.cc lacks `${old}`")
  endif()
  string(REPLACE "${old}" "${new}" fsm "${fsm}")
  set(fsm "${fsm}" PARENT_SCOPE)
endfunction()

xgrammar_replace("&CompactFSMWithStartEndSerializeHelper::fsm," "")
xgrammar_replace("picojson::value SerializeJSONValue(const CompactFSM& value) {"
                 "static thread_local CompactFSM last_read_fsm;
                  picojson::value SerializeJSONValue(const CompactFSM& value) {")
xgrammar_replace(
  "return detail::json_serializer::AutoDeserializeJSONValuePImpl(result, value, type_name);"
  "auto error = detail::json_serializer::AutoDeserializeJSONValuePImpl(result, value, type_name);
   last_read_fsm = *result;
   return error;")
xgrammar_replace("CompactFSMWithStartEndSerializeHelper() = default;"
                 "CompactFSMWithStartEndSerializeHelper() : fsm(last_read_fsm) {}")

file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/shared_fsm.new "${fsm}")
file(COPY_FILE ${CMAKE_CURRENT_BINARY_DIR}/shared_fsm.new ${CMAKE_CURRENT_BINARY_DIR}/shared_fsm.cc
     ONLY_IF_DIFFERENT)
