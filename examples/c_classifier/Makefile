# `make run` classifies a cat, and `make run IMAGE=photo.ppm` any picture. Building needs the `examples` extra.
PYTHON ?= python3
BUILD ?= build
IMAGE ?= $(BUILD)/cat.ppm
CFLAGS ?= -std=c99 -O2 -Wall -Wextra

$(BUILD)/classify: classify.c $(BUILD)/network.o
	$(CC) $(CFLAGS) -I$(BUILD) -o $@ $^ -lm -pthread

$(BUILD)/network.o: network.toml classifier.py ../resnet18.py
	$(PYTHON) -m einkern export network.toml --out $(BUILD)/network $(EXPORT)

$(BUILD)/labels.txt: samples.py
	$(PYTHON) samples.py $(BUILD)

.PHONY: run
run: $(BUILD)/classify $(BUILD)/labels.txt
	$(BUILD)/classify $(IMAGE) $(BUILD)/labels.txt
