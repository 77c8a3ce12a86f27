/* build.py looks for this text in a library, to tell whether it was built from these sources. */
#include "call.h"

#define QUOTE(text) #text
#define QUOTE_VALUE(macro) QUOTE(macro)

EXPORT const char paceline_source_hash[] = QUOTE_VALUE(SOURCE_HASH);
