// printf is built in. The rest lets host helpers parse; no kernel can call it, as with nvcc.
#pragma once
typedef struct _IO_FILE FILE;
#define stdout ((FILE*)1)
#define stderr ((FILE*)2)
#define EOF (-1)
extern "C" int fprintf(FILE*, const char*, ...);
extern "C" int snprintf(char*, size_t, const char*, ...);
extern "C" int puts(const char*);
extern "C" int fflush(FILE*);
