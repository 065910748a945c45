.PHONY: assemble refresh

assemble:
	python3 -m tools assemble

refresh:
	python3 -m tools refresh $(FILES)
