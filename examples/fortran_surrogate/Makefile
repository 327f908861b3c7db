# `make run` builds and runs the simulation.
PYTHON ?= python3
BUILD ?= build
FFLAGS ?= -std=f2008 -O2 -Wall -Wextra
ifeq ($(origin FC),default)
FC = gfortran
endif

# Compiled and linked in one step, so that surrogate.f90 leaves no surrogate.o of its own in place of einkern's.
$(BUILD)/front: front.f90 $(BUILD)/surrogate.o
	$(FC) $(FFLAGS) -J$(BUILD) -o $@ $(BUILD)/surrogate.f90 $^ -pthread

$(BUILD)/surrogate.o: surrogate.toml chemistry.py
	$(PYTHON) -m einkern export surrogate.toml --out $(BUILD)/surrogate $(EXPORT)

.PHONY: run
run: $(BUILD)/front
	$(BUILD)/front
