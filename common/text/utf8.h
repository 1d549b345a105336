#pragma once

#include "common/base/utf8.h"
