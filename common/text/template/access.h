// Attribute and item access, by Jinja's rules: what is missing is Undefined, but accessing a member
// of Undefined throws TemplateError.
#pragma once

#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

// `value.name`: a method or attribute, else the item of that name.
Value GetAttribute(Runtime& runtime, const Value& value, std::string_view name);

// Whether `name` is a method that changes a list or a dict. As in transformers, those are
// Undefined.
bool IsMutator(std::string_view name);

// `value[key]`: an item, else the method or attribute of that name.
Value GetItem(Runtime& runtime, const Value& value, const Value& key);

// Dict::Find() and Dict::Set(), with their work counted.
void SetKey(Runtime& runtime, Dict& dict, const Value& key, const Value& value);
const Value* FindKey(Runtime& runtime, const Dict& dict, const Value& key);

// `value[start:stop:step]`; a part that was left out is None.
Value Slice(Runtime& runtime, const Value& value, const Value& start, const Value& stop,
            const Value& step);

int64_t Length(Runtime& runtime, const Value& value);

bool IsIterable(const Value& value);

// Returns what a `for` visits: items, keys or characters. This exhausts an iterator.
Items Iterate(Runtime& runtime, const Value& value);

// After Iterate(), gives an iterator back the items that were not needed.
void PutBack(const Value& value, Items unread);

// The (key, value) tuples of a dict.
std::vector<Value> Pairs(Runtime& runtime, const Dict& dict);

}  // namespace kvrelay::jinja
