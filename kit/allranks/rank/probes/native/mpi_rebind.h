/* Lead the MPI calls of libraries that were loaded before the shim to it. The loader has bound them to MPI itself. */
#pragma once
#if defined(__linux__) && defined(__LP64__)
#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* An entry of a library's tables, through which it calls a function of MPI. */
typedef struct Slot {
  void **address;
  const char *name;
  int is_read_only;
  struct Slot *next;
} Slot;

typedef struct {
  uintptr_t in_mpi; /* an address within MPI, whose calls of its own functions stay as they are */
  Slot *slots;
} Search;

static const ElfW(Phdr) *segment_at(const struct dl_phdr_info *object, ElfW(Word) type, uintptr_t address) {
  for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
    if (segment->p_type == type && address - (object->dlpi_addr + segment->p_vaddr) < segment->p_memsz) return segment;
  return NULL;
}

static uintptr_t dynamic_entry(const struct dl_phdr_info *object, ElfW(Sxword) tag) {
  for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
    if (segment->p_type != PT_DYNAMIC) continue;
    for (const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + segment->p_vaddr); entry->d_tag != DT_NULL; entry++)
      if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

/* glibc has turned these entries into addresses; other loaders leave them as offsets. */
static const void *dynamic_table(const struct dl_phdr_info *object, ElfW(Sxword) tag) {
  uintptr_t value = dynamic_entry(object, tag);
  return (void *)(value && value < object->dlpi_addr ? object->dlpi_addr + value : value);
}

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)getpagesize(); }

static void find_slots(const struct dl_phdr_info *object, ElfW(Sxword) table, ElfW(Sxword) size, Search *search) {
  const ElfW(Rela) *relocations = dynamic_table(object, table);
  const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
  const char *names = dynamic_table(object, DT_STRTAB);
  size_t count = relocations && symbols && names ? dynamic_entry(object, size) / sizeof *relocations : 0;
  for (size_t i = 0; i < count; i++) {
    size_t symbol = ELF64_R_SYM(relocations[i].r_info);
    if (!symbol || strncmp(names + symbols[symbol].st_name, "MPI_", 4)) continue;
    uintptr_t address = object->dlpi_addr + relocations[i].r_offset;
    const ElfW(Phdr) *loaded = segment_at(object, PT_LOAD, address), *locked = segment_at(object, PT_GNU_RELRO, address);
    if (!loaded || !(loaded->p_flags & PF_W)) continue;
    /* The loader protects only whole pages of that segment. */
    int is_read_only = locked && address < page_of(object->dlpi_addr + locked->p_vaddr + locked->p_memsz);
    Slot *slot = malloc(sizeof *slot);
    *slot = (Slot){(void **)address, names + symbols[symbol].st_name, is_read_only, search->slots};
    search->slots = slot;
  }
}

static int search_object(struct dl_phdr_info *object, size_t size, void *data) {
  Search *search = data;
  if (segment_at(object, PT_LOAD, search->in_mpi)) return 0;
  find_slots(object, DT_RELA, DT_RELASZ, search);
  if (dynamic_entry(object, DT_PLTREL) == DT_RELA) find_slots(object, DT_JMPREL, DT_PLTRELSZ, search);
  return 0;
}

static int overwrite(const Slot *slot, void *function) {
  void *page = (void *)page_of((uintptr_t)slot->address);
  if (slot->is_read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return 0;
  *slot->address = function;
  if (slot->is_read_only) mprotect(page, getpagesize(), PROT_READ);
  return 1;
}

/* Takes the loader's handles. Returns whether all went well. A slot that leads to a profiler or another MPI stays. */
int allranks_rebind(void *mpi, void *shim) {
  Search search = {(uintptr_t)dlsym(mpi, "PMPI_Init")};
  dl_iterate_phdr(search_object, &search); /* it holds a lock, under which dlsym could deadlock */
  int is_whole = 1;
  while (search.slots) {
    Slot *slot = search.slots;
    void *theirs = dlsym(mpi, slot->name), *ours = dlsym(shim, slot->name);
    if (theirs && *slot->address == theirs && ours != theirs) is_whole &= overwrite(slot, ours);
    search.slots = slot->next;
    free(slot);
  }
  return is_whole;
}
#endif
